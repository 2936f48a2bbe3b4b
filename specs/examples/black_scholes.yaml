# The prices of European options. The whole spec becomes one kernel.
spec: 1
params:
  rate: 0.02
  volatility: 0.3
inputs:
  spot: f32[N]
  strike: f32[N]
  years: f32[N]
blocks:
  normal_cdf(x): 0.5 + 0.5 * erf(x * sqrt(0.5))
graph:
  spread: volatility * sqrt(years)
  d1: (log(spot / strike) + (rate + volatility ** 2 / 2) * years) / spread
  discounted: strike * exp(-rate * years)
  call: spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
  put: call - spot + discounted
outputs: [call, put]
