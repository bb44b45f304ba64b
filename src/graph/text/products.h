/* products.h: products in .sf text, read and written by their table. Both need a rescuer. */
#ifndef SF_TEXT_PRODUCTS_H
#define SF_TEXT_PRODUCTS_H

#include "graph/products/products.h"
#include "graph/text/reader.h"

/* SF_OP_COUNT if no product has the name. */
sf_op sf_product_named(sf_name name);
/* Reads the operands, attributes and name that follow the "(". Operands may go in order. */
sf_status sf_read_product(sf_reader *in, sf_op op, sf_product_parts *out_parts);

/* With the fewest digits that read back as the same value of the dtype. In print.c. */
void sf_put_real(sf_text *text, double value, sf_dtype dtype);
/* Appends ", name=value" for each attribute that differs from its default. */
void sf_put_attributes(sf_text *text, const sf_product *product, int spatial_axes);

#endif
