"""Lets PyPI's torchvision load beside a torch for CPUs.

Its compiled operators are built for CUDA's torch, and its image transforms use none of them.
"""

import sys
import types

sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")
