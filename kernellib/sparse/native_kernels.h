// Included once for each instruction set.
#include "kernellib/sparse/native_convert.h"
#include "kernellib/sparse/native_product.h"
