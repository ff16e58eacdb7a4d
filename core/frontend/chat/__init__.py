"""Turns conversations into prompts, whatever the model's chat template can and cannot take."""

from core.frontend.chat.messages import Message
from core.frontend.chat.renderers import read_template
from core.frontend.chat.template import ChatTemplate

__all__ = ["ChatTemplate", "Message", "read_template"]
