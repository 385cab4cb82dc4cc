// Hands each source on unchanged, for the stand-in driver to build.
#include <cstring>
#include <string>

extern "C" {
int nvrtcCreateProgram(std::string **out, const char *source) { return *out = new std::string(source), 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcDestroyProgram(std::string **program) { return delete *program, 0; }
int nvrtcGetPTXSize(std::string *program, size_t *out) { return *out = program->size() + 1, 0; }
int nvrtcGetPTX(std::string *program, char *out) { return std::strcpy(out, program->c_str()), 0; }
}
