"""Conversations: messages as files have them, chat templates, thinking, and the tokens of turns and replies."""
