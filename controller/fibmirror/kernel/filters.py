"""What Linux does to transit packets besides routing them."""

from fibmirror.kernel.values import Family

FilterKey = tuple[int, Family]  # a link, or 0 for every link
Filter = str
