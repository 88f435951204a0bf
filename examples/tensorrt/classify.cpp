// classify BUNDLE/model.plan PIXELS
//
// PIXELS holds raw uint8 images, [rows, channels, size, size], resized and cropped as the bundle's
// manifest.json says. Prints each image's node, whose name is in that manifest, and its confidence.

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << message << '\n';
  }
};

void require(bool done, const std::string& problem) {
  if (!done) throw std::runtime_error(problem);
}

void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

std::vector<char> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.good(), "cannot read " + path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Of one row of a bundle's tensor, which holds uint8, bool, float32 or int64.
size_t row_bytes(const nvinfer1::ICudaEngine& engine, const char* name) {
  const auto type = engine.getTensorDataType(name);
  size_t bytes = type == nvinfer1::DataType::kINT64 ? 8 : type == nvinfer1::DataType::kFLOAT ? 4 : 1;
  const auto shape = engine.getTensorShape(name);
  for (int axis = 1; axis < shape.nbDims; ++axis) bytes *= shape.d[axis];
  return bytes;
}

void classify(const std::vector<char>& plan, const std::vector<char>& pixels) {
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));  // first, because TensorRT may crash where there is no driver

  Logger logger;
  std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
  require(runtime != nullptr, "cannot start TensorRT");
  std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  require(engine != nullptr, "cannot load the engine: export it again for this TensorRT version and GPU");
  std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
  require(context != nullptr, "cannot prepare the engine for this GPU");

  const size_t most = engine->getProfileShape("images", 0, nvinfer1::OptProfileSelector::kMAX).d[0];
  std::map<std::string, std::shared_ptr<void>> buffers;
  for (int index = 0; index < engine->getNbIOTensors(); ++index) {
    const char* name = engine->getIOTensorName(index);
    const size_t bytes = most * row_bytes(*engine, name);
    void* memory;
    check(cudaMalloc(&memory, bytes));
    buffers[name].reset(memory, cudaFree);
    check(cudaMemsetAsync(memory, 1, bytes, stream));  // an `allow` input, if any, then allows every class
    require(context->setTensorAddress(name, memory), std::string("cannot bind ") + name);
  }

  const size_t image_bytes = row_bytes(*engine, "images");
  require(pixels.size() % image_bytes == 0, "each image must have " + std::to_string(image_bytes) + " bytes");
  const size_t count = pixels.size() / image_bytes;
  std::vector<int64_t> node(most);
  std::vector<float> confidence(most);
  const auto copy = [&](void* to, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  };
  for (size_t start = 0; start < count; start += most) {
    const size_t rows = std::min(most, count - start);
    for (const auto& [name, buffer] : buffers) {
      if (engine->getTensorIOMode(name.c_str()) != nvinfer1::TensorIOMode::kINPUT) continue;
      auto shape = engine->getTensorShape(name.c_str());
      shape.d[0] = rows;
      require(context->setInputShape(name.c_str(), shape), "cannot set the shape of " + name);
    }
    copy(buffers.at("images").get(), pixels.data() + start * image_bytes, rows * image_bytes);
    require(context->enqueueV3(stream), "cannot run the engine");
    copy(node.data(), buffers.at("node").get(), rows * sizeof(int64_t));
    copy(confidence.data(), buffers.at("confidence").get(), rows * sizeof(float));
    check(cudaStreamSynchronize(stream));
    for (size_t row = 0; row < rows; ++row) std::cout << node[row] << '\t' << confidence[row] << '\n';
  }
  check(cudaStreamDestroy(stream));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    require(argc == 3, "usage: classify BUNDLE/model.plan PIXELS");
    classify(read_file(argv[1]), read_file(argv[2]));
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
