from tests.store.simulated import gpu_process

__all__ = ["gpu_process"]
