"""Work that opgraft should at least not slow down: its default policy beside Inductor.

python benchmarks/whole_models.py prefill resnet-50
"""

from __future__ import annotations

import copy
from functools import partial

import contest
import torch
from checks import require_accurate
from decoders import Step
from language_models import Model
from results import DEFAULT_POLICY_FLOOR, Recorder, Row, Table, argument_parser, at_least
from transformers import ResNetConfig, ResNetModel

PROMPT_TOKENS = 2048
BATCHES = {"resnet-50": 32, "resnet-50-batch-1": 1}
ROWS = ["prefill", *BATCHES]
RESNET_BYTES = 4e9
METHOD = (
    "Seeded random weights. The prefill is in bf16, fills a static cache and keeps the last "
    "token's logits. ResNet-50 is in fp16 and channels-last. On a GPU both sides use "
    "reduce-overhead. Before timing, results must be within twice eager's relative L2 error "
    f"against float64. {contest.METHOD}"
)


class Prefill(Step):
    calls = 4


class ResNet(contest.Contender):
    def __init__(self, batch: int, device: str, tiny: bool, backend: str) -> None:
        super().__init__(backend, device)
        small = {"depths": [1, 1], "hidden_sizes": [64, 128], "embedding_size": 16}
        config, side = (ResNetConfig(**small), 32) if tiny else (ResNetConfig(), 224)
        like = {"device": device, "dtype": torch.float16, "memory_format": torch.channels_last}
        model = ResNetModel(config).eval().to(**like)
        self.images = torch.randn(batch, 3, side, side).to(**like)
        torch._dynamo.mark_static_address(self.images)
        exact = copy.deepcopy(model).double()(self.images.double()).last_hidden_state.cpu()
        eager = model(self.images).last_hidden_state.cpu()
        self.forward = torch.compile(model, **contest.compile_arguments(backend, device))
        self.warm_up({"pointwise_conv": 1} if device == "cuda" and batch > 1 and not tiny else {})
        self.facts["error"] = require_accurate([self.run().cpu()], [eager], [exact])

    def run(self) -> torch.Tensor:
        return self.forward(self.images).last_hidden_state


def judge(name: str, figures: contest.Figures) -> Row:
    row = contest.compared(name, figures)
    row.targets.append(at_least("default policy", row.ratio, DEFAULT_POLICY_FLOOR))
    return row


def case(key: str, device: str, tiny: bool) -> contest.Case:
    backends = ["reduce-overhead" if device == "cuda" else "inductor", "opgraft"]
    if key in BATCHES:
        contender = partial(ResNet, BATCHES[key], device, tiny)
        name = f"ResNet-50, batch {BATCHES[key]}"
        return contest.Case(name, contender, backends, RESNET_BYTES, judge)
    shape, tokens = Model("Llama-3.2-1B", device, tiny), 64 if tiny else PROMPT_TOKENS
    contender = partial(Prefill, shape, 1, tokens, tokens, [])
    name = f"{shape.name}, prefill of {tokens}"
    return contest.Case(name, contender, backends, shape.process_bytes(), judge)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--profile", action="store_true", help="list opgraft's GPU kernels")
    parser.add_argument("--tiny", action="store_true", help="try the script on small models")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")

    table = Table("Whole models, default policy", "Speed-up over Inductor in the same mode", METHOD)
    recorder = Recorder("whole_models" + "-tiny" * arguments.tiny, table, arguments)
    cases = [case(key, arguments.device, arguments.tiny) for key in arguments.rows or ROWS]
    contest.hold(cases, recorder, arguments.device, arguments.patience, arguments.profile)


if __name__ == "__main__":
    main()
