"""Each kernel's typed parameters, launches, resources and search space, in a module for each op.

Planners make kernels. Launchers, the tuner, reports and `emit` read them back from a schedule.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
