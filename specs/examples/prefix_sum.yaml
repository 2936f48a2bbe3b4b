# An account's balance after each payment, and whether it is overdrawn. The comparison is fused into the scan.
spec: 1
params:
  opening_balance: 100
inputs:
  payments: f32[N]
graph:
  balance: opening_balance + cumsum(payments)
  overdrawn: balance < 0
outputs: [balance, overdrawn]
