"""The only place that decides whether something passed. Evidence in, checks out.

Each of four questions has a module: were the results `kept`, was the load `offered`, was it `served` as
asked, and was it within the `slo`. `conditions` says which of their checks a run, a stage, a step or a group
must pass, and `verdict` puts the outcome into words.
"""
