// RUN: canonicalize

// CHECK-LABEL: %squares_in =
// CHECK-NEXT:  %[[SQUARE:.*]] = core.square %squares_in
// CHECK-NEXT:  core.output %[[SQUARE]], %[[SQUARE]]
%squares_in = core.input : fp32[4, 8]
%two = core.constant {value = 2.0} : fp32[]
%product = core.mul %squares_in, %squares_in : fp32[4, 8]
%power = core.pow %squares_in, %two : fp32[4, 8]
core.output %product, %power

// An exponent is compared exactly.
// CHECK-LABEL: %inexact_in =
// CHECK:       core.pow %inexact_in
%inexact_in = core.input : fp32[4, 8]
%nearly_two = core.constant {value = 2.001} : fp32[]
%inexact = core.pow %inexact_in, %nearly_two : fp32[4, 8]
core.output %inexact

// CHECK-LABEL: %root_in =
// CHECK-NEXT:  %[[ROOT:.*]] = core.rsqrt %root_in
// CHECK-NEXT:  core.output %[[ROOT]]
%root_in = core.input : fp32[4, 1]
%one = core.constant {value = 1.0} : fp32[]
%root = core.sqrt %root_in : fp32[4, 1]
%inverse = core.div %one, %root : fp32[4, 1]
core.output %inverse

// Only a division by the count makes a mean.
// CHECK-LABEL: %mean_in =
// CHECK:       %[[MEAN:.*]] = core.mean %mean_in {axes = [1]}
// CHECK:       core.output %[[MEAN]], %unbiased
%mean_in = core.input : fp32[4, 8]
%sum = core.sum %mean_in {axes = [1]} : fp32[4, 1]
%eight = core.constant {value = 8.0} : fp32[]
%seven = core.constant {value = 7.0} : fp32[]
%mean = core.div %sum, %eight : fp32[4, 1]
%unbiased = core.div %sum, %seven : fp32[4, 1]
core.output %mean, %unbiased

// A round trip through a wider type vanishes. One through a narrower type rounds, and stays.
// CHECK-LABEL: %bf16_in =
// CHECK:       core.output %bf16_in, %rounded
%bf16_in = core.input : bf16[8]
%fp32_in = core.input : fp32[8]
%wide = core.cast %bf16_in : fp32[8]
%same = core.cast %wide : bf16[8]
%narrow = core.cast %fp32_in : bf16[8]
%rounded = core.cast %narrow : fp32[8]
core.output %same, %rounded

// The flattening around a matmul cancels, and the result keeps its host value.
// CHECK-LABEL: %x =
// CHECK:       core.matmul %x, %weight : bf16[batch, 3, 5] host {{.*}}"view_1"
// CHECK-NEXT:  core.output
%x = core.input : bf16[batch, 3, 8]
%weight = core.input : bf16[8, 5]
%flat = core.reshape %x : bf16["3*batch", 8]
%mm = core.matmul %flat, %weight : bf16["3*batch", 5] host [["mm"]]
%unflat = core.reshape %mm : bf16[batch, 3, 5] host [["view_1"]]
core.output %unflat

// Opaque ops may have effects, so they are neither merged nor dropped.
// CHECK-COUNT-2: core.opaque {op = "rand"}
%first = core.opaque {op = "rand"} : fp32[4]
%second = core.opaque {op = "rand"} : fp32[4]
