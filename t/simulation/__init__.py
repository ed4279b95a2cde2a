"""Workers, a broker and their faults, played out from a seed on a clock that jumps.

``scenario`` draws what is to happen, ``worker`` drives the real ``Engine``, ``broker`` is what the
workers share, and ``world`` keeps the time and checks the guarantees. To follow one schedule::

    python -m t.simulation BROKER WEATHER SEED
"""
