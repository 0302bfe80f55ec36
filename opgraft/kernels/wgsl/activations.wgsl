fn relu(x: vec4f) -> vec4f { return select(max(x, vec4f(0)), x, is_nan(x)); }
fn relu2(x: vec4f) -> vec4f { return relu(x) * relu(x); }
fn relu6(x: vec4f) -> vec4f { return select(clamp(x, vec4f(0), vec4f(6)), x, is_nan(x)); }
fn at_least(x: vec4f, n: f32) -> vec4f { return select(max(x, vec4f(n)), x, is_nan(x)); }
fn leaky_relu(x: vec4f, slope: f32) -> vec4f { return select(x, x * slope, x < vec4f(0)); }
fn nan_to_zero(x: vec4f) -> vec4f { return select(x, vec4f(0), is_nan(x)); }
fn minus_inf_to_nan(x: vec4f) -> vec4f { return select(x, x + x * 0, x < vec4f(0)); }
fn hardswish(x: vec4f) -> vec4f { return x * (relu6(x + 3) / 6); }

// The exponential never overflows, which WGSL leaves undefined.
fn sigmoid(x: vec4f) -> vec4f {
  let small = exp(-abs(x));
  return select(vec4f(1), small, x < vec4f(0)) / (1 + small);
}

fn silu(x: vec4f) -> vec4f { return x * sigmoid(x); }

// (1 + tanh(u)) / 2 = sigmoid(2 u)
fn gelu_tanh(x: vec4f) -> vec4f { return x * sigmoid(1.59576912 * (x + 0.044715 * x * x * x)); }

// Abramowitz and Stegun's formula 7.1.26 for erfc, with an absolute error below 1.5e-7.
fn gelu(x: vec4f) -> vec4f {
  let z = min(abs(x) * 0.70710678, vec4f(16));
  let t = 1 / (1 + 0.3275911 * z);
  let series = (((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t;
  let tail = 0.5 * (series + 0.254829592) * t * exp(-z * z);
  return x * select(1 - tail, tail, x < vec4f(0));
}
