# A low-pass filter with the gain of a Butterworth filter and no phase shift. Each transform is one kernel.
spec: 1
import: [numpy]
params:
  cutoff: 0.05                 # in cycles per sample
  order: 4
inputs:
  signals: f32[COUNT, SAMPLES]
graph:
  gain: (1 + (rfftfreq(SAMPLES) / cutoff) ** (2 * order)) ** -0.5
  filtered: irfft(rfft(signals) * gain, SAMPLES)
outputs: [filtered]
