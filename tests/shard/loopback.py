"""`python loopback.py SCRIPT ARGUMENTS` runs a script whose collectives stay on this host.

Left alone, gloo listens wherever the host's name points, and JAX has no setting for that.
"""

import runpy
import sys

import jaxlib._jax

make, made = jaxlib._jax.make_gloo_tcp_collectives, []


def on_loopback(**options):
    made.append(True)
    return make(**options, hostname="127.0.0.1")


if __name__ == "__main__":
    jaxlib._jax.make_gloo_tcp_collectives = on_loopback
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert made, "JAX made its collectives in another way"
