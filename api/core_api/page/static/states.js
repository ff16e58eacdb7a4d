// The words for each state of a replica or of the server. A `notice` is shown across the page.

export const STATES = {
  ready: { label: "Ready", tone: "good" },
  restarting: {
    label: "Restarting",
    tone: "warning",
    notice: "The engine failed, and is restarting. Open answers will resume where they paused.",
  },
  recomputing: {
    label: "Resuming",
    tone: "warning",
    notice: "The engine has restarted, and is catching up with the answers that were open.",
  },
  quarantine: {
    label: "Recovering",
    tone: "warning",
    notice: "The engine has restarted, and is looking for the request that made it fail. New requests wait.",
  },
  unavailable: {
    label: "Stalled",
    tone: "warning",
    notice: "The engine is making no progress. If that lasts, it will be restarted.",
  },
  asleep: {
    label: "Asleep",
    tone: "warning",
    notice: "The engine is asleep. Requests wait until it is woken.",
  },
  draining: {
    label: "Shutting down",
    tone: "warning",
    notice: "The server is shutting down. Open answers may finish, and new requests are refused.",
  },
  stopped: {
    label: "Stopped",
    tone: "bad",
    notice: "The engine has stopped for good. The server's log has the cause.",
  },
  gone: {
    label: "Offline",
    tone: "bad",
    notice: "The server is not answering. It may have stopped, or be loading its model. This page reconnects by itself.",
  },
  locked: { label: "Locked", tone: "none" },
};
