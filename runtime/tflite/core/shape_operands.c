/* The operators whose kernels may put off sizing an output until they run. The list errs on the
 * side of "may". Codes are those of BuiltinOperator in LiteRT's schema. */
#include "file.h"

enum { FIRST = 1, SECOND = 2, THIRD = 4, FOURTH = 8, ALWAYS = ALWAYS_SHAPED_BY_RUN };

static const int8_t operands[] = {
    [10] = ALWAYS,                  /* HASHTABLE_LOOKUP */
    [22] = SECOND,                  /* RESHAPE */
    [23] = SECOND,                  /* RESIZE_BILINEAR */
    [30] = ALWAYS,                  /* SKIP_GRAM */
    [33] = ALWAYS,                  /* EMBEDDING_LOOKUP_SPARSE */
    [34] = SECOND,                  /* PAD */
    [37] = SECOND | THIRD,          /* BATCH_TO_SPACE_ND */
    [38] = SECOND | THIRD,          /* SPACE_TO_BATCH_ND */
    [39] = SECOND,                  /* TRANSPOSE */
    [40] = SECOND,                  /* MEAN */
    [45] = SECOND | THIRD | FOURTH, /* STRIDED_SLICE */
    [48] = SECOND,                  /* TOPK_V2 */
    [49] = FIRST,                   /* SPLIT */
    [56] = SECOND,                  /* ARG_MAX */
    [60] = SECOND,                  /* PADV2 */
    [65] = SECOND | THIRD,          /* SLICE */
    [67] = FIRST,                   /* TRANSPOSE_CONV */
    [68] = SECOND,                  /* SPARSE_TO_DENSE */
    [69] = SECOND,                  /* TILE */
    [70] = SECOND,                  /* EXPAND_DIMS */
    [74] = SECOND,                  /* SUM */
    [79] = SECOND,                  /* ARG_MIN */
    [81] = SECOND,                  /* REDUCE_PROD */
    [82] = SECOND,                  /* REDUCE_MAX */
    [85] = SECOND,                  /* ONE_HOT */
    [89] = SECOND,                  /* REDUCE_MIN */
    [91] = SECOND,                  /* REDUCE_ANY */
    [94] = FIRST,                   /* FILL */
    [96] = FIRST | SECOND | THIRD,  /* RANGE */
    [97] = SECOND,                  /* RESIZE_NEAREST_NEIGHBOR */
    [100] = SECOND,                 /* MIRROR_PAD */
    [102] = SECOND | THIRD,         /* SPLIT_V */
    [103] = ALWAYS,                 /* UNIQUE */
    [109] = FIRST,                  /* WHERE */
    [118] = ALWAYS,                 /* IF */
    [119] = ALWAYS,                 /* WHILE */
    [120] = THIRD,                  /* NON_MAX_SUPPRESSION_V4 */
    [121] = THIRD,                  /* NON_MAX_SUPPRESSION_V5 */
    [122] = THIRD,                  /* SCATTER_ND */
    [125] = FIRST | SECOND,         /* SEGMENT_SUM */
    [130] = SECOND,                 /* BROADCAST_TO */
    [131] = SECOND,                 /* RFFT2D */
    [140] = SECOND,                 /* REDUCE_ALL */
    [141] = FIRST,                  /* CONV_3D_TRANSPOSE */
    [146] = FIRST,                  /* RANDOM_STANDARD_NORMAL */
    [148] = FIRST,                  /* RANDOM_UNIFORM */
    [149] = FIRST | SECOND,         /* MULTINOMIAL */
    [153] = SECOND | THIRD,         /* UNSORTED_SEGMENT_PROD */
    [154] = SECOND | THIRD,         /* UNSORTED_SEGMENT_MAX */
    [155] = SECOND | THIRD,         /* UNSORTED_SEGMENT_SUM */
    [157] = SECOND | THIRD,         /* UNSORTED_SEGMENT_MIN */
    [200] = ALWAYS,                 /* STABLEHLO_WHILE */
    [203] = SECOND,                 /* DILATE */
    [209] = ALWAYS,                 /* STABLEHLO_CASE */
};

int shape_operands(int32_t code) { return (uint32_t)code < COUNT(operands) ? operands[code] : 0; }

bool is_random(int32_t code) {
    enum { RANDOM_STANDARD_NORMAL = 146, RANDOM_UNIFORM = 148, MULTINOMIAL = 149 };
    return code == RANDOM_STANDARD_NORMAL || code == RANDOM_UNIFORM || code == MULTINOMIAL;
}

bool is_pure(int32_t code) {
    enum { HASHTABLE_FIND = 137, HASHTABLE_SIZE = 139, READ_VARIABLE = 143 };
    return code != CUSTOM_OP && code != HASHTABLE_FIND && code != HASHTABLE_SIZE &&
           code != READ_VARIABLE && !is_random(code);
}
