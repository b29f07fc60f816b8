"""Let Optuna drive a search through ask and tell. It needs `pip install optuna`."""

import functools

import optuna

import loopwright as lw
from loopwright.tuning import Tuner, likeliest, options


def suggest(trial, site):
    """A policy: Optuna picks among the site's options, which come likeliest first."""
    choices = list(options(site))
    if len(choices) < 2:
        return None
    # The options at a site may depend on earlier decisions, and Optuna wants one range under each name.
    return choices[trial.suggest_int(f"{site.name}/{len(choices)}", 0, len(choices) - 1)]


def search(func, trials, **settings):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=0))
    with Tuner(func, label="optuna", **settings) as tuner:
        tuner.measure(tuner.ask(likeliest))
        for _ in range(trials):
            trial = study.ask()
            candidate = tuner.ask(functools.partial(suggest, trial))
            seconds = None if candidate is None else tuner.measure(candidate).seconds
            if seconds is None:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(trial, seconds)
        return tuner.result()


if __name__ == "__main__":
    result = search(lw.ops.matmul(384, 384, 384), trials=40)
    print(result.schedule.trace)
    print(result)
