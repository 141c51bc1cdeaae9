"""HTTP routes, wire formats and the web page.

The main thread runs the engine: it loads the models, steps their schedulers in turns and writes each job's tokens. The
event loop, on `colibri-http`, owns the connections, `Guards`, `Metrics` and `Service.jobs`; it submits, reads and
cancels jobs, and never runs a pass. The workers of `Pace` parse and tokenize requests and encode responses that are not
streamed. The engine wakes the event loop only through `Job.notify`.

A request's host, key and size are checked before its body is read. Its jobs are cancelled when its client leaves, and
every error is sent in the shape of the API that was called.
"""
