"""What replies to a model's turns: the Python tool, or a user's class."""
