// A rank's shared memory: an anonymous file that the other ranks of its host map.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <string>
#include <system_error>

namespace spola {

constexpr size_t kLine = 64;
constexpr size_t kPage = 4096;

constexpr size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

// The memory has no name in any file system, counts against no /dev/shm, and is gone with its last process.
class Window {
 public:
  // A new zeroed window. Pages take memory only once they are touched.
  Window(const std::string& name, size_t bytes) : file_(memfd_create(name.c_str(), MFD_CLOEXEC)), owner_(getpid()) {
    check(fchmod(file_.number, S_IRUSR | S_IWUSR), "fchmod");
    check(ftruncate(file_.number, static_cast<off_t>(bytes)), "ftruncate");
    struct flock lock = whole_file();
    check(fcntl(file_.number, F_SETLK, &lock), "fcntl");
    map();
  }

  // Another process's window, by its entry under /proc. The kernel opens that only for the same user.
  explicit Window(const std::string& path) : file_(open(path.c_str(), O_RDWR | O_CLOEXEC)) { map(); }

  // Zeroed memory that no other process can map, for a lone process or a system that refuses to share.
  explicit Window(size_t bytes) { map(bytes, MAP_PRIVATE | MAP_ANONYMOUS); }

  ~Window() { munmap(data_, size_); }

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  int descriptor() const { return file_.number; }

  // False in a forked child, which inherits the mapping but must not speak for its parent. Private memory is its own.
  bool made_here() const { return file_.number < 0 || owner_ == getpid(); }

  // The owner holds a record lock. The kernel drops it when that process ends, and a forked child does not inherit it.
  bool owner_alive() const {
    struct flock lock = whole_file();
    return made_here() || (fcntl(file_.number, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
  }

 private:
  struct File {
    explicit File(int opened) : number(opened) { check(opened, "cannot open shared memory"); }
    File() = default;
    File(const File&) = delete;
    ~File() {
      if (number >= 0) close(number);
    }
    int number = -1;
  };

  static void check(int result, const char* what) {
    if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  }

  static struct flock whole_file() {
    struct flock lock{};
    lock.l_type = F_WRLCK;
    return lock;
  }

  void map() {
    struct stat status;
    check(fstat(file_.number, &status), "fstat");
    map(static_cast<size_t>(status.st_size), MAP_SHARED);
  }

  void map(size_t bytes, int flags) {
    size_ = bytes;
    void* address = mmap(nullptr, size_, PROT_READ | PROT_WRITE, flags, file_.number, 0);
    if (address == MAP_FAILED) check(-1, "mmap");
    data_ = static_cast<std::byte*>(address);
  }

  File file_;
  pid_t owner_ = 0;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace spola
