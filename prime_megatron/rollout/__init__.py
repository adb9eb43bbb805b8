"""Generating and grading the responses that a step trains on.

- A `Response` is one sample of the policy for a prompt, finished or not (`engines/interface.py`).
- A `Group` is a prompt with its `rollout.n` responses and, once they are graded, their grades (`groups.py`).
- The `RolloutState` is the groups that one step leaves to the next, which a checkpoint holds (`state.py`).
- A `Rollout` is the groups that a step has used up, and the `Batch` that it trains on (`generation.py`).

The trainer talks to a `Generation`, whose engines are on its own ranks or on rollout ranks. Beside each engine, a
`Sampler` submits and grades groups until its `Window` says that the step can end.
"""
