"""What plain PyTorch computes for a case, under the names that a graph's results have."""

import copy
import inspect

import torch

from planner.frontends.pytorch import capture


def captured(case):
    return capture(case.model, kwargs=case.batch, loss=case.loss)


def tensors_of(case):
    return dict(case.model.named_parameters()) | dict(case.model.named_buffers()) | case.batch


def run_eagerly(case):
    model = copy.deepcopy(case.model)
    batch = {name: item.clone() if torch.is_tensor(item) else item for name, item in case.batch.items()}
    if case.loss:
        names = inspect.signature(model.forward).parameters
        further = [name for name in list(inspect.signature(case.loss).parameters)[1:] if name in batch]
        result = model(**{name: item for name, item in batch.items() if name in names or name not in further})
        loss = case.loss(result, **{name: batch[name] for name in further})
    else:
        result = model(**batch)
        loss = getattr(result, "loss", result)
    loss.backward()
    expected = {"loss": loss.detach().reshape(())}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            expected[f"grad.{name}"] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    before = dict(case.model.named_buffers())
    changed = {name: buffer for name, buffer in model.named_buffers() if not torch.equal(buffer, before[name])}
    return expected | {f"update.{name}": buffer for name, buffer in changed.items()}


def assert_matches(found, expected, tolerance=1e-4):
    """Each tensor is judged by its own size, with a floor for gradients that are zero but for rounding."""
    floor = 0.01 * max(float(tensor.abs().max()) for name, tensor in expected.items() if name.startswith("grad."))
    for name, tensor in expected.items():
        scale = max(float(tensor.abs().max()), floor)
        torch.testing.assert_close(
            found[name], tensor, rtol=0, atol=tolerance * scale, msg=lambda message, name=name: f"{name}: {message}"
        )
