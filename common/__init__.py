"""The core: what an algorithm cannot do without. No paper's network, loss or loop lives here.

`common.harness` adds what makes a long run safe, and the core never imports it.
"""
