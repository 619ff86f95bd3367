"""flowqmc beside its peers, each as a whole process from a cold start.

    python -m benchmarks.race EVENT --data FOLDER [--peers PYTHON]

    first      the first answer on a 2-D density
    means      posterior means, beside NUTS and Laplace importance sampling
    evidence   log Z from a NumPy likelihood, beside nautilus and pocoMC
    calls      the error at 500,000 calls, beside vegas and SciPy's qmc_quad

`EVENT --help` describes an event, and how to run a single row of it. PYTHON is the interpreter of
an environment with benchmarks/peers/requirements.txt. Run on an otherwise idle machine.
"""
