"""One tuning: from a key's inputs and a budget to a record. It knows no store and no lock.

    trials = Trials(request, inputs, budget, stopwatch, monitor, warn)
    selection = Selection(request, history)
    record = Tuning(request, history, selection, trials, budget, stopwatch, PRESETS["fast"]).run()

`driver` gives the order of the steps. `select/` chooses the candidates, `processes/` compiles
them ahead, `trial/` runs and checks each, and `timing/` races those that pass.
"""
