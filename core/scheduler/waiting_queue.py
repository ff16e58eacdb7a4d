"""The requests that wait for a row and pages."""

import bisect
from collections import deque

from core.scheduler.request import Request, Status
from core.scheduler.sequence import SharedPrompt


class WaitingQueue:
    """Keeps waiting requests in order of urgency.

    A prompt's choices take one place between them, and each moves up as the one before leaves. So
    a thousand choices that wait for their prefix cost a step no more than one does.
    """

    def __init__(self) -> None:
        self.requests: list[Request] = []
        """Most urgent first, with only the first waiting choice of each prompt."""
        self._later_choices: dict[SharedPrompt, deque[Request]] = {}

    def add(self, request: Request) -> None:
        """Queue a new request."""
        prompt = request.sequence.prompt
        if prompt in self._later_choices:
            self._later_choices[prompt].append(request)
        else:
            self._later_choices[prompt] = deque()
            bisect.insort(self.requests, request)

    def put_back(self, request: Request) -> None:
        """Queue a preempted request, which has a place of its own."""
        bisect.insort(self.requests, request)

    def remove(self, request: Request) -> None:
        """Take out a request that was admitted or has finished."""
        index = bisect.bisect_left(self.requests, request)
        if index == len(self.requests) or self.requests[index] is not request:
            return  # an aborted later choice, which is dropped when its turn comes
        del self.requests[index]
        prompt = request.sequence.prompt
        later = self._later_choices.get(prompt, deque())
        while later and later[0].status is Status.FINISHED:
            later.popleft()
        if later:
            bisect.insort(self.requests, later.popleft())
        else:
            self._later_choices.pop(prompt, None)
