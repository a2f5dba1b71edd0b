// Every activation function.

// `factor * sigmoid(x)`.
fn logistic(factor: vec4f, x: vec4f) -> vec4f {
    return factor / (1.0 + exp(min(-x, vec4f(80.0))));
}

// The standard normal distribution function, by Abramowitz and Stegun's 7.1.26: within 1e-7.
fn normal(x: vec4f) -> vec4f {
    let z = min(abs(x) * 0.70710678, vec4f(9.0));
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-z * z);
    return select(1.0 - tail, tail, x < vec4f());
}

// The cases are numbered in src/activation.rs.
fn activate(x: vec4f, activation: u32, parameter: f32) -> vec4f {
    var y: vec4f;
    switch activation {
        case 0u: { y = x; }
        case 1u: { y = logistic(x, parameter * x); }
        case 2u: { y = x * normal(x); }
        // (1 + tanh(u)) / 2 is sigmoid(2u).
        case 3u: { y = logistic(x, x * (1.59576912 + 0.07135481627 * x * x)); }
        case 4u: { y = max(x, vec4f()); }
        case 5u: { y = max(x, vec4f()) * max(x, vec4f()); }
        case 6u: { y = logistic(vec4f(1.0), x); }
        default: { y = soft_cap(x, parameter); }
    }
    return select(y, x, is_nan(x));
}
