// RUN: match-linear

%x = core.input : bf16[2, 8]
%out_in = core.input : bf16[5, 8]
%in_out = core.input : bf16[8, 5]
%bias = core.input : bf16[5]

// CHECK: %plain = fused.linear %x, %out_in {layers = [{dtype = "bf16", weight_axes = "out_in"}]}
%transposed = core.transpose %out_in {axes = [1, 0]} : bf16[8, 5]
%plain = core.matmul %x, %transposed : bf16[2, 5]

// A scale after the bias multiplies both terms.
// CHECK:      %scaled = fused.linear %x, %in_out, %bias
// CHECK-SAME: weight_axes = "in_out", addend = true, alpha = 1.5, beta = 0.5
%product = core.matmul %x, %in_out {alpha = 3.0} : bf16[2, 5]
%biased = core.add %bias, %product : bf16[2, 5]
%half = core.constant {value = 0.5} : bf16[]
%scaled = core.mul %biased, %half : bf16[2, 5]

// A product that something else reads does not take in its bias.
// CHECK:      %shared = fused.linear %x, %in_out {
// CHECK-NEXT: core.add %shared, %bias
%shared = core.matmul %x, %in_out : bf16[2, 5]
%later = core.add %shared, %bias : bf16[2, 5]

// Operands are read as they are stored. With fp32 results, that is a router.
// CHECK: %upcast = fused.router %x, %in_out {layers = [{dtype = "fp32"
%wide_x = core.cast %x : fp32[2, 8]
%wide_weight = core.cast %in_out : fp32[8, 5]
%upcast = core.matmul %wide_x, %wide_weight : fp32[2, 5]

// CHECK: %scores = core.matmul {{.*}} reason = "its right operand is computed in the graph
%keys = core.opaque %in_out {op = "relu"} : bf16[8, 5]
%scores = core.matmul %x, %keys : bf16[2, 5]

core.output %plain, %scaled, %shared, %later, %upcast, %scores
