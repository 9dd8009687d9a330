"""Turns conversations into text with a model's chat template, for training and for generating alike."""

from spola.data.chat.rendering import ChatTemplate as ChatTemplate, Example as Example
