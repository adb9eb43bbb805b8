"""A user's source of credit with a model of each kind, all of sizes that `plan` knows offline."""

OWN_SOURCE = """
from prime_megatron.credit.models import LanguageModel, StepModel, ValueModel
from prime_megatron.credit.source import CreditSource


class Many(CreditSource):
    def __init__(self, judge_layout=None):
        self.reference = LanguageModel()
        self.student = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct", lr=1e-5)
        self.critic = ValueModel(lr=1e-5, prompts_per_update=16, epochs=2)
        self.judge = StepModel("jinachris/PURE-PRM-7B", parallel=judge_layout)

    def advantages(self, batch):
        raise AssertionError("neither plan nor doctor runs the source's own code")
"""
