"""The limits on the work that may wait for the engine."""

from collections.abc import Callable

from core_api.errors import ApiError, retry_later


class RequestQueue:
    """Counts open choices and images, and waiting prompt tokens. It refuses what is too much."""

    def __init__(
        self,
        max_choices: int | None,
        max_tokens: int | None,
        max_image_bytes: int | None,
        running: Callable[[], int],
    ) -> None:
        """`running` returns the number of choices that the engine is running. None is no limit."""
        self._max_choices, self._max_tokens, self._running = max_choices, max_tokens, running
        self._max_image_bytes = max_image_bytes
        self._open_choices = self._waiting_tokens = self._image_bytes = 0

    def add_choices(self, choices: int) -> None:
        """This comes before tokenising, so that a full queue refuses at no cost."""
        self.add_tokens(0)
        if self._max_choices and self._open_choices + choices > self._max_choices:
            waiting = self._open_choices - self._running()
            if waiting > 0 and waiting + choices > self._max_choices:
                message = f"{waiting} requests wait, and --max-queue-length is {self._max_choices}."
                raise retry_later(429, f"{message} Try again shortly.", 1)
        self._open_choices += choices

    def add_tokens(self, tokens: int) -> None:
        """A prompt counts once, however many choices it has."""
        if self._max_tokens:
            limit = f"--max-queued-tokens is {self._max_tokens}"
            if tokens > self._max_tokens:
                message = f"The prompts have {tokens} tokens, and {limit}. Send fewer at a time."
                raise ApiError(400, message, "prompt")
            if self._waiting_tokens + max(tokens, 1) > self._max_tokens:
                message = f"{self._waiting_tokens} prompt tokens wait, and {limit}."
                raise retry_later(429, f"{message} Try again shortly.", 1)
        self._waiting_tokens += tokens

    def add_images(self, nbytes: int) -> None:
        """A request holds its resized pixels until it ends, for a preemption or a restart."""
        if self._max_image_bytes:
            limit = f"--max-open-image-bytes is {self._max_image_bytes}"
            if nbytes > self._max_image_bytes:
                message = f"The images have {nbytes} bytes once resized, and {limit}. Send fewer."
                raise ApiError(400, message, "messages")
            if self._image_bytes + nbytes > self._max_image_bytes:
                message = f"Open requests hold {self._image_bytes} bytes of images, and {limit}."
                raise retry_later(429, f"{message} Try again shortly.", 1)
        self._image_bytes += nbytes

    def release(self, choices: int, tokens: int, image_bytes: int = 0) -> None:
        """Count off choices and images that have ended, and the tokens that no longer wait."""
        self._image_bytes -= image_bytes
        self._open_choices -= choices
        self._waiting_tokens -= tokens
