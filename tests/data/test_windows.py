import random

from prime_megatron.data.steps import PrmInput
from prime_megatron.data.windows import read_in_windows


def test_every_step_that_fits_is_read_once_behind_the_question_and_the_steps_before_it():
    rng, prompt = random.Random(0), [-1, -1, -1]
    for _ in range(300):
        sizes, room = [rng.choice([1, 2, 3, 5, 12]) for _ in range(rng.randrange(30))], rng.randrange(-1, 16)

        def encode(part, sizes=sizes):
            body = [number for number in part for _ in range(sizes[number])]
            return PrmInput(prompt, body, [body.index(number) + sizes[number] - 1 for number in part])

        windows = read_in_windows(encode, len(sizes), len(prompt) + room)
        fitting = [number for number, size in enumerate(sizes) if size <= room]
        assert [number for window in windows for number in window.steps] == fitting
        for window in windows:
            body = window.input.body
            assert window.input.prompt == prompt and len(body) <= room and window.context_tokens <= room // 2
            assert body == encode(range(body[0], window.steps.stop)).body
            assert [body[read] for read in window.input.reads] == list(window.steps)
            assert body.index(window.steps.start) == window.context_tokens
