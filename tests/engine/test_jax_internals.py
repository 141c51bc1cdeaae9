"""What the project takes from private parts of JAX, on whichever JAX is installed.

It needs nothing but the package, so that it also runs beside the newest JAX, where pytest is not installed.
"""

import socket
import subprocess
import sys
import unittest

# JAX starts once in a process, so this gets one of its own.
ONE_HOST = """
import sys
import jax
import psutil
from colibri_jax.engine.distributed import jax_internals

address = sys.argv[1]
jax.distributed.initialize(address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address)
store = jax_internals.key_value_store()
store.key_value_set("folder/key", "first")
store.key_value_set("folder/key", "second", allow_overwrite=True)
assert store.key_value_dir_get("folder/") == [("folder/key", "second")]

jax_internals.listen_for_collectives_at("127.0.0.2")
assert not jax_internals.has_started()
assert jax.numpy.arange(3).sum() == 3
assert jax_internals.has_started()
listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
assert "127.0.0.2" in listening, listening
jax.distributed.shutdown()
"""


class JaxInternals(unittest.TestCase):
    def test_a_host_shares_values_and_listens_where_it_is_told(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        done = subprocess.run([sys.executable, "-c", ONE_HOST, address], capture_output=True, text=True, timeout=120)
        self.assertEqual(done.returncode, 0, done.stderr)


if __name__ == "__main__":
    unittest.main()
