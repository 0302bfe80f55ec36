// RUN: lower{target=h100 replayed=true}

%one = core.input : bf16[1, 2048]
%few = core.input : bf16[2, 8, 2048]
%many = core.input : bf16[17, 2048]
%weight = core.input : bf16[6144, 2048]

// CHECK: fused.linear %one, {{.*}}kernel = "multiply_sum", tile = [1, 2]
%a = fused.linear %one, %weight {layers = [{dtype = "bf16", weight_axes = "out_in"}]} : bf16[1, 6144]

// CHECK: fused.linear %few, {{.*}}kernel = "matrix_units", tile = [16, 16]
%b = fused.linear %few, %weight {layers = [{dtype = "bf16", weight_axes = "out_in"}]} : bf16[2, 8, 6144]

// CHECK:     fused.linear %many, {{.*}} reason = "it has 17 tokens, and {{.*}} past 16"
// CHECK-NOT: schedule
%c = fused.linear %many, %weight {layers = [{dtype = "bf16", weight_axes = "out_in"}]} : bf16[17, 6144]

// CHECK:     fused.rms_norm %relu {{.*}} reason = "torch can merge it with its neighbours
// CHECK-NOT: schedule
%relu = core.opaque %one {op = "relu"} : bf16[1, 2048]
%d = fused.rms_norm %relu {dtype = "bf16", epsilon = 0.5} : bf16[1, 2048]

// CHECK:      fused.rms_norm %a
// CHECK-SAME: kernel = "norm_rows"
%e = fused.rms_norm %a {dtype = "bf16", epsilon = 0.5} : bf16[1, 6144]

core.output %b, %c, %d, %e
