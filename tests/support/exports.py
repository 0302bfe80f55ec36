"""Exports torch models to ONNX, as users do."""

import warnings

import torch


def export(model, inputs, path, *, opset=18, dynamo=True, dynamic=False, **options):
    """Inputs are named in0, in1 and so on. `dynamic` frees their first two axes."""
    names = [f"in{index}" for index in range(len(inputs))]
    if dynamic and dynamo:
        axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        options.setdefault("dynamic_shapes", [axes] * len(inputs))
    elif dynamic:
        options.setdefault("dynamic_axes", {name: {0: "batch", 1: "tokens"} for name in names})
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            tuple(inputs),
            path,
            input_names=names,
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **options,
        )
    return path
