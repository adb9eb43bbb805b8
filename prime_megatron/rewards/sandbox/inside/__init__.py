"""The code that runs inside the sandbox, which sees this folder alone: standard library and relative imports only."""
