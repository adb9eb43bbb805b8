# The baseline of `sums_tool`: the same training, and nothing replies.
extends: sums_tool
run: {dir: runs/sums/no-tool}
rollout: {environment: null, max_turns: 1}
