"""Tables, pages and plots of finished runs."""

import logging

# matplotlib would print notes about its font cache, and about a home folder that it cannot write.
logging.getLogger("matplotlib").addHandler(logging.NullHandler())
