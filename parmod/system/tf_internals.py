"""All that parmod imports from the private parts of TensorFlow and Keras.

Check each name before raising their versions. Importing this file loads both.
"""

# ruff: noqa: F401

from keras.src.backend.common import global_state as keras_state
from keras.src.layers.layer import CallContext
from keras.src.utils.naming import reset_uids
from tensorflow.compiler.xla.xla_data_pb2 import DotDimensionNumbers
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.autograph.pyct import loader as autograph_loader
from tensorflow.python.eager.context import context as eager_context
from tensorflow.python.eager.execute import quick_execute
from tensorflow.python.framework import config as tf_config
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.ops.handle_data_util import copy_handle_data
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data
from tensorflow.python.pywrap_tfe import TF_GetXlaConstantFoldingDisabled
from tensorflow.python.util._pywrap_util_port import IsMklEnabled
