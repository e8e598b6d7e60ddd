"""A model's markup: how its replies mark reasoning and tool calls, and how its chat template takes them back."""
