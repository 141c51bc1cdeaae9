"""The wire format of OpenAI's APIs."""
