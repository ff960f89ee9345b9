"""Flow-matching and DDIM schedulers, each with three ways to look up a step's coefficients.

- `index` looks them up with the timestep that lives on the device, so the host waits for the device on every step.
- `cpu` looks them up with the host's copy of the timestep.
- `gather` keeps the table on the device and selects with gather and where.

All three read the same float32 table and do the same arithmetic, so their outputs are equal bit for bit.
"""

import torch
from torch import Tensor

from spdiag.specs.workload import TRAIN_TIMESTEPS


class FlowMatching:
    """Euler steps along a predicted velocity, on a schedule shifted toward high noise."""

    SHIFT = 3.0

    def __init__(self, steps: int, schedule: str, device: torch.device) -> None:
        linear = torch.linspace(1, 0, steps + 1, dtype=torch.float64)[:-1]
        self.sigmas = (self.SHIFT * linear / (1 + (self.SHIFT - 1) * linear)).float().to(device)
        self.timesteps = self.sigmas * TRAIN_TIMESTEPS
        self.host_timesteps: list[float] = self.timesteps.tolist()
        self.schedule = schedule

    def step(self, velocity: Tensor, step: int, sample: Tensor) -> Tensor:
        sigma, following = self._look_up(step)
        return sample + (following - sigma) * velocity

    def _look_up(self, step: int) -> tuple[Tensor, Tensor | float]:
        last = len(self.sigmas) - 1
        if self.schedule == "gather":
            at = (self.timesteps == self.timesteps[step]).int().argmax(0, keepdim=True)
            return self.sigmas.gather(0, at), torch.where(at < last, self.sigmas.gather(0, (at + 1).clamp(max=last)), 0)
        if self.schedule == "cpu":
            index = self.host_timesteps.index(self.host_timesteps[step])
        else:
            index = int((self.timesteps == self.timesteps[step]).nonzero().item())  # two syncs
        return self.sigmas[index], self.sigmas[index + 1] if index < last else 0.0


class DDIM:
    """Deterministic DDIM on predicted noise, with linear betas."""

    def __init__(self, steps: int, schedule: str, device: torch.device) -> None:
        alphas = torch.cumprod(1 - torch.linspace(1e-4, 0.02, TRAIN_TIMESTEPS, dtype=torch.float64), 0)
        home = device if schedule == "gather" else torch.device("cpu")
        # A row scales the signal, scales the noise, and undoes the first: dividing by a host scalar rounds
        # differently from dividing by a device one.
        self.table = torch.stack([alphas.sqrt(), (1 - alphas).sqrt(), alphas.rsqrt()], 1).float().to(home)
        self.clean = torch.tensor([1.0, 0.0, 1.0], device=home)
        self.stride = TRAIN_TIMESTEPS // steps
        self.host_timesteps = [self.stride * step for step in reversed(range(steps))]
        self.timesteps = torch.tensor(self.host_timesteps, device=device)
        self.schedule = schedule

    def step(self, noise: Tensor, step: int, sample: Tensor) -> Tensor:
        (_, noise_scale, unscale), (next_signal_scale, next_noise_scale, _) = self._look_up(step)
        return next_signal_scale * ((sample - noise_scale * noise) * unscale) + next_noise_scale * noise

    def _look_up(self, step: int) -> tuple[Tensor, Tensor]:
        if self.schedule == "gather":
            at = self.timesteps[step].expand(1, 3)
            following = self.table.gather(0, (at - self.stride).clamp(min=0))
            return self.table.gather(0, at)[0], torch.where(at >= self.stride, following, self.clean)[0]
        timestep = self.host_timesteps[step] if self.schedule == "cpu" else self.timesteps[step]
        previous = timestep - self.stride
        # With a device timestep, each index is a sync and so is the `if`; moving the table would not cure either.
        return self.table[timestep], self.table[previous] if previous >= 0 else self.clean


SCHEDULERS: dict[str, type[FlowMatching | DDIM]] = {"flow": FlowMatching, "ddim": DDIM}
