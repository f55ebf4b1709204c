"""Images as the features that a frozen public network finds in them."""
