// RUN: canonicalize,match-rms-norm

%x = core.input : bf16[4, 8]
%residual = core.input : bf16[4, 8]
%weight = core.input : fp32[8]
%epsilon = core.constant {value = 1.0e-05} : fp32[]

// CHECK:      %out, %hidden = fused.rms_norm %x, %residual, %weight
// CHECK-SAME: {dtype = "fp32", epsilon = 1.0e-05, residual = "bf16", weight = true,
// CHECK-SAME: round_normed = "bf16"}
// CHECK-NEXT: core.output %out, %hidden
%hidden = core.add %x, %residual : bf16[4, 8]
%wide = core.cast %hidden : fp32[4, 8]
%squares = core.square %wide : fp32[4, 8]
%mean = core.mean %squares {axes = [1]} : fp32[4, 1]
%shifted = core.add %epsilon, %mean : fp32[4, 1]
%root = core.rsqrt %shifted : fp32[4, 1]
%normed = core.mul %wide, %root : fp32[4, 8]
%rounded = core.cast %normed : bf16[4, 8]
%widened = core.cast %rounded : fp32[4, 8]
%out = core.mul %weight, %widened : fp32[4, 8]
core.output %out, %hidden

// A square input hides the axis from the shapes.
// CHECK-NOT: fused.rms_norm
// CHECK:     core.rsqrt {{.*}} reason = "the mean runs over axis 0, not the last"
%columns = core.input : fp32[8, 8]
%column_squares = core.square %columns : fp32[8, 8]
%column_mean = core.mean %column_squares {axes = [0]} : fp32[1, 8]
%column_root = core.rsqrt %column_mean : fp32[1, 8]
%by_column = core.mul %columns, %column_root : fp32[8, 8]
core.output %by_column

// Without its reduced axis, the root scales columns.
// CHECK-NOT: fused.rms_norm
// CHECK:     core.rsqrt {{.*}} reason = "the root does not line up with the rows
%rows = core.input : fp32[8, 8]
%row_squares = core.square %rows : fp32[8, 8]
%row_mean = core.mean %row_squares {axes = [1]} : fp32[8, 1]
%dropped = core.reshape %row_mean : fp32[8]
%row_root = core.rsqrt %dropped : fp32[8]
%misaligned = core.mul %rows, %row_root : fp32[8, 8]
core.output %misaligned
