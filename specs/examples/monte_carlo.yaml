# The price of an Asian call option. Each thread simulates one path in registers, and no random value is stored.
spec: 1
params:
  paths: 1000000
  days: 252
  strike: 100
  rate: 0.02
  volatility: 0.3
inputs:
  spot: f32
  seed: i32
blocks:
  step(state, day):            # [price, sum of the daily prices]
    log_return: normal((rate - volatility ** 2 / 2) / days, volatility / sqrt(days), paths, seed=seed, stream=day)
    next_price: state[0] * exp(log_return)
    return: "[next_price, state[1] + next_price]"
graph:
  payoff: exp(-rate) * maximum(iterate(step, days, [spot, 0])[1] / days - strike, 0)
  price: mean(payoff)
  standard_error: sqrt(mean((payoff - price) ** 2) / paths)
outputs: [price, standard_error]
