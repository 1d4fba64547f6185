"""How each command's result looks, as text and as JSON."""
