// RUN: fuse{target=h100 replayed=true}

%one = core.input : bf16[1, 2048]
%many = core.input : bf16[65, 2048]
%gate = core.input : bf16[8192, 2048]
%up = core.input : bf16[8192, 2048]

// CHECK-NOT: fused.rms_norm
// CHECK:     %gated = fused.gated_mlp %one, %gate, %up {{.*}}kind = "silu"{{.*}} norm = {
%normed = fused.rms_norm %one {dtype = "bf16", epsilon = 0.5} : bf16[1, 2048]
%g = fused.linear %normed, %gate {layers = [{dtype = "bf16", weight_axes = "out_in"}]} : bf16[1, 8192]
%u = fused.linear %normed, %up {layers = [{dtype = "bf16", weight_axes = "out_in"}]} : bf16[1, 8192]
%sigmoid = core.sigmoid %g : bf16[1, 8192]
%silu = core.mul %g, %sigmoid : bf16[1, 8192]
%gated = core.mul %u, %silu : bf16[1, 8192]

// Nothing merges where the merged op would be declined. The gated MLP is still counted.
// CHECK: %prefill_gate = fused.linear %many, %gate
// CHECK: %prefill_up = fused.linear %many, %up
// CHECK: core.mul {{.*}}pattern = "gated_mlp", reason = "it has 65 tokens{{.*}} problem = "relu(gate)
%prefill_gate = fused.linear %many, %gate {layers = [{dtype = "bf16", weight_axes = "out_in"}]} : bf16[65, 8192]
%prefill_up = fused.linear %many, %up {layers = [{dtype = "bf16", weight_axes = "out_in"}]} : bf16[65, 8192]
%zero = core.constant {value = 0.0} : bf16[]
%relu = core.max %prefill_gate, %zero : bf16[65, 8192]
%left = core.mul %relu, %prefill_up : bf16[65, 8192]

core.output %gated, %left
