/* table.c: each product's slots and attributes. Interning, .sf text and the bindings follow it. */
#include "shapefuse/products.h"

#define ATTRIBUTE(name, type, member, least)                                                       \
  { name, SF_ATTRIBUTE_##type, offsetof(sf_product, member), least }

static const sf_attribute_info of_matmul[] = {
    ATTRIBUTE("alpha", FACTOR, matmul.alpha, 0),
    ATTRIBUTE("beta", FACTOR, matmul.beta, 0),
    ATTRIBUTE("host_kernel", INTEGER, matmul.host_kernel, 0),
    ATTRIBUTE("odd_rows", BOOL, matmul.has_odd_rows, 0),
    {0}};

static const sf_attribute_info of_attention[] = {
    ATTRIBUTE("scale", FACTOR, attention.scale, 0),
    ATTRIBUTE("causal", BOOL, attention.is_causal, 0),
    ATTRIBUTE("dropout", REAL, attention.dropout, 0),
    ATTRIBUTE("log_sum_exp_multiple", INTEGER, attention.log_sum_exp_multiple, 1),
    ATTRIBUTE("host_kernel", INTEGER, attention.host_kernel, 0),
    {0}};

static const sf_attribute_info of_convolution[] = {
    ATTRIBUTE("stride", AXES, convolution.stride, 1),
    ATTRIBUTE("padding", AXES, convolution.padding, 0),
    ATTRIBUTE("dilation", AXES, convolution.dilation, 1),
    ATTRIBUTE("transposed", BOOL, convolution.is_transposed, 0),
    ATTRIBUTE("output_padding", AXES, convolution.output_padding, 0),
    ATTRIBUTE("groups", INTEGER, convolution.groups, 1),
    {0}};

static const sf_attribute_info of_scaled_matmul[] = {
    ATTRIBUTE("dtype", DTYPE, scaled_matmul.dtype, 0),
    ATTRIBUTE("fast_sums", BOOL, scaled_matmul.has_fast_sums, 0),
    {0}};

static const sf_attribute_info of_sort[] = {ATTRIBUTE("descending", BOOL, sort.is_descending, 0),
                                            {0}};

static const sf_attribute_info none[] = {{0}};

static const sf_product_info products[] = {
    {{"x", "y", "bias"}, {"output"}, 0x3, of_matmul},
    {{"query", "key", "value", "mask"}, {"output", "log_sum_exp"}, 0x7, of_attention},
    {{"query", "key", "value", "mask", "gradient", "output", "log_sum_exp"},
     {"query", "key", "value", "mask"},
     0x17,
     of_attention},
    {{"x", "weight", "bias"}, {"output"}, 0x3, of_convolution},
    {{"x", "weight", "gradient"}, {"x", "weight", "bias"}, 0x7, of_convolution},
    {{"x", "y", "bias", "x_scale", "y_scale"}, {"output"}, 0x3, of_scaled_matmul},
    {{"x", "y", "offsets"}, {"output"}, 0x7, none},
    {{"x", "count"}, {"values", "places"}, 0x1, of_sort}};

const sf_product_info *sf_product_describe(sf_op op) {
  switch (op) {
  case SF_OP_MATMUL: return &products[0];
  case SF_OP_ATTENTION: return &products[1];
  case SF_OP_ATTENTION_BACKWARD: return &products[2];
  case SF_OP_CONVOLUTION: return &products[3];
  case SF_OP_CONVOLUTION_BACKWARD: return &products[4];
  case SF_OP_SCALED_MATMUL: return &products[5];
  case SF_OP_GROUPED_MATMUL: return &products[6];
  case SF_OP_SORT: return &products[7];
  default: return NULL;
  }
}
