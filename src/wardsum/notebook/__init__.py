"""How things look in a notebook. Their `_repr_html_` methods call `views`."""
