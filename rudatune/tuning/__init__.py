"""One tuning: from a key's inputs and a budget to a record. It knows no store and no lock.

    trials = Trials(request, inputs, budget, stopwatch, monitor, warn)
    record = Tuning(request, history, Selection(request, history), trials, budget, stopwatch).run()

`driver` gives the order of the steps. `select/` chooses the candidates, `processes/` compiles
them ahead, `trial/` runs and checks each, and `timing/` races those that pass.
"""
