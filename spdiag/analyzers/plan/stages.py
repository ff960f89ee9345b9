"""The stages that run once a video, and that sequence parallelism does not shard."""

from spdiag.analyzers.plan.device import Device
from spdiag.analyzers.plan.job import Job
from spdiag.specs.hardware import GPUS

# diffusers' Wan VAE in bfloat16 decoded 9 frames of 832x480 in 229 ms of kernels on an H100. Latte's VAE is
# assumed to cost the same for each pixel.
_VAE_MS_PER_PIXEL = 229 / (9 * 832 * 480)
# The encoders of T5-XXL and umT5-XXL: 24 layers, 4,096 wide, with a gated feed-forward of 10,240.
_TEXT_PARAMETERS = 24 * (4 * 4096**2 + 3 * 4096 * 10240)
_TEXT_OVERHEAD = 2  # assumed: the encoder's time over that of its matrix products
_H100 = Device.from_table(GPUS["h100"])


def unsharded_ms(job: Job, device: Device) -> dict[str, float]:
    """Empty for a model whose text encoder and VAE are unknown."""
    video = job.video
    if not (video.width and video.height and video.frames) or job.model.size == "tiny" or not device.is_gpu:
        return {}
    # The VAE is taken as half convolutions and half passes over memory.
    slower = (_H100.matmul_tflops / device.matmul_tflops + _H100.copy_gbps / device.copy_gbps) / 2
    prompt_ms = max(
        2 * job.model.text_tokens * _TEXT_PARAMETERS / device.matmul_tflops / 1e9,
        device.stream_ms(2 * _TEXT_PARAMETERS),
    )
    return {
        "text_encoder": job.passes * prompt_ms * _TEXT_OVERHEAD,
        "vae": video.width * video.height * video.frames * _VAE_MS_PER_PIXEL * slower,
    }
