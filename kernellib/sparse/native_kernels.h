// Gathers the sparse kernels into the one header that for_each_isa.h compiles.

#include "kernellib/sparse/native_convert.h"
#include "kernellib/sparse/native_product.h"
